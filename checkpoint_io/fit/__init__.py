"""The Keras callback, which saves during `fit` and resumes it."""
