from checkpoint_io.runtime.budget import Budget

MIB = 1 << 20


def test_staged_values_and_other_workers_leave_less_room():
    budget = Budget(200 * MIB)
    with (
        budget.holding(80 * MIB),
        budget.workers(2, 20 * MIB) as first,
        budget.workers(16, 20 * MIB) as second,
        budget.workers(16, 20 * MIB) as third,
    ):
        assert (first, second, third) == (2, 4, 1)
    with budget.workers(16, 20 * MIB) as alone:
        assert alone == 10
