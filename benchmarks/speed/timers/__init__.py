"""Programs that each time one workload in a new process. They take a case and print measurements, both as JSON."""
