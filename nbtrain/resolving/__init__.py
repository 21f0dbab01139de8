"""Works out what a job means. The form, `check`, `plan` and `train` all start from `resolve`."""
