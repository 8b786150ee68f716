"""Saving to a `Store`, and listing what is in it."""

import numpy as np

import checkpoint_io as cio
from checkpoint_io.storage import locate


def names(store):
    return sorted(locate(store.folder, store.options).storage.names(store.folder))


def leftovers(store):
    """Hidden files, and uploads that are neither finished nor aborted."""
    found = [name for name in names(store) if name.startswith(".")]
    if not store.is_local:
        storage = locate(store.folder, store.options).storage
        bucket, key = storage._bucket, storage._key(store.folder)
        found += bucket.listing(f"{key}/.shardwright/", *([None] if store.kind == "gcs" else []))
        if store.kind == "azure":
            found += set(bucket.listing(f"{key}/", ["uncommittedblobs"])) - {
                *bucket.listing(f"{key}/")
            }
        for count in (1, 2, 3, 4) if store.kind in ("moto", "minio") else ():
            found += bucket._uploads(f"{key}/ckpt.data-00000-of-{count:05d}")
    return found


def save(store, value, size=10, name="ckpt", **settings):
    arrays = {"a": np.full(size, value, "i4")}
    return cio.save(f"{store.folder}/{name}", arrays, storage_options=store.options, **settings)


def value_at(store):
    (value,) = np.unique(cio.load(f"{store.folder}/ckpt", storage_options=store.options)["a"])
    return value
