"""Models without some of their blocks: repairing, measuring and exporting them."""
