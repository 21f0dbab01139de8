"""Other trainers' commands, configs and metadata, turned into jobs. Nothing in them is ever run."""
