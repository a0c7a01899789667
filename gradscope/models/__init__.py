"""Opening and naming models. The only code that touches Keras's private parts."""
