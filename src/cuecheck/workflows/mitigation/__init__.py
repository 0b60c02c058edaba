"""Training remedies beside a control, and comparing them."""
