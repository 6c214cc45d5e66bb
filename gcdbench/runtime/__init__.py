"""Model execution: `Classifier`, its backends, and its handling of devices and outputs."""
