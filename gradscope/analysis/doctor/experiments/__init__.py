"""Training copies of the model, as it is and with repairs, to show what helps."""
