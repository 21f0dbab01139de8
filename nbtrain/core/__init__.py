"""What everything else stands on: the job, errors, files, text, hosts and the families' specs."""
