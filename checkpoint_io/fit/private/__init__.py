"""The private names of Keras that the callback needs to steer `fit`."""
