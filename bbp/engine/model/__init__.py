"""What a model is: its blocks, its residual and its readout, and the probes that find them."""
