"""Work on whole checkpoints, without TensorFlow: reshard, compare, summarize and convert."""
