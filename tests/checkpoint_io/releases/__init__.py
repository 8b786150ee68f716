"""Today's code opens, and goes on from, the folders that earlier releases wrote.

Each subfolder is named after its release's commit, and must never change. With a checkout of that
commit at RELEASE, these commands wrote it, from inside the subfolder:

    PYTHONPATH=RELEASE python ../tree_runs.py
    PYTHONPATH=RELEASE KERAS_BACKEND=tensorflow python ../fit_runs.py
    PYTHONPATH=RELEASE KERAS_BACKEND=jax python ../fit_runs.py
    sed -i "s|$PWD|@FOLDER@|" mirrored/local/{.shardwright-mirror,*.jsonl}

Git keeps neither hard links nor times, so the files are as a user's would be after a plain copy.
"""
