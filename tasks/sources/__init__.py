"""The composition of reading, annotation and encoding, behind `opening.open_source`."""
