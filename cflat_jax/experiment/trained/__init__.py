"""What can be done with a run's model: predicting, evaluating, exporting and passing it on."""
