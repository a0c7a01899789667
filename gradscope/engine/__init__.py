"""One forward and one backward pass, read at different places."""

from gradscope.models.runtime import import_tensorflow

import_tensorflow()  # settles Keras's backend before any module here imports it
