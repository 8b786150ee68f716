"""Python runs this first in each process that a test starts.

Importing TensorFlow makes a million objects. Walking them in full garbage collections, during the
import and again at exit, would take a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 10_000)
atexit.register(gc.freeze)
