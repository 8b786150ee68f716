"""The command `doctor`, which tests Shardwright on this machine's devices and a folder."""
