"""Run tasks in this process, in local workers, or on an executor."""
