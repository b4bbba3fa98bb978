"""Reading the text that a model is measured on."""
