"""Arrays in, numbers out; no I/O. Inside this package NaN stands for "undefined"."""
