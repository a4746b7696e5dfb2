"""The stages of a run. Start reading at `driver.py`."""
