"""bbp's own kernels. Each is used only where it is known to give the right numbers."""
