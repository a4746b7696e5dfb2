"""Classification metrics, the scored rows of a run, and analyses of finished runs."""
