"""All calls to MLflow. MLflow is imported on first use, and an outage never stops a run."""
