"""The JSON that a manager stores in comments of the state file."""

import json
import math
import re

import pytest

from checkpoint_io.manager.catalog import Catalog, Entry
from checkpoint_io.manager.comments import Comments
from checkpoint_io.manager.records import Record
from checkpoint_io.manager.retention import Retention

RULES = {"latest": 2, "best": 1, "metric": "loss", "maximize": False, "every": None}
MANAGER = {"name": "a", "held": ["a-1"], "preserved": [], "last_preserved": 4.0, "rules": RULES}


def comment(fields):
    return f"shardwright-manager {json.dumps(fields)}"


def parse(fields, manager="a"):
    return Comments.parse([comment(fields)], manager, re.compile(rf"{manager}-\d+"))


def test_a_record_keeps_infinite_metrics_and_undecodable_names():
    record = Record("\udcff-1", 5.0, 1, {"\udcff": math.inf}, "\udcff")
    assert Record.from_json(record.to_json()) == record


@pytest.mark.parametrize("field", ["name", "time", "step", "metrics", "metric", "maximize"])
def test_a_record_that_lacks_a_required_field_is_ignored(field):
    fields = json.loads(Record("a-1", 5.0).to_json())
    del fields[field]
    assert Record.from_json(json.dumps(fields)) is None


@pytest.mark.parametrize("time", [math.nan, math.inf, -math.inf, 10**400, "4"], ids=range(5))
def test_a_managers_comment_needs_a_finite_time(time):
    assert parse(MANAGER | {"last_preserved": time}).status is None


def test_malformed_rules_leave_the_rest_of_the_comment_valid():
    status = parse(MANAGER | {"rules": RULES | {"best": "1"}}).status
    assert (status.retention(), status.held) == (None, {"a-1"})


def test_a_rewrite_keeps_the_comments_of_other_managers():
    entry = Entry(Record("b-1", 5.0), stamp=5.0, held=True, files="f")
    catalog = Catalog([entry], last_preserved=4.0, rules=Retention(**RULES, hours=1))
    assert parse(MANAGER, "b").rewritten("b", catalog) == [
        comment(MANAGER),
        f"shardwright {entry.record.to_json(files='f')}",
        comment(MANAGER | {"name": "b", "held": ["b-1"], "log": None}),
    ]
