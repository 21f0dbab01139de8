"""The run store: how a run is kept in its folder, so that a crash or a half-synced Drive loses as little as possible.

A run is a folder with a record (run.json), checkpoints, exports and a manifest. It may exist in several copies at
once: the output folder, which can be on Drive, and a working copy on the local disk of each machine that trains it.
Drive delivers files late, in any order, cut off or never, so no single file can be trusted to say where the run stands.

Each call of `train` adds a *segment* to the record, with an id, a start time and the step that it starts from. Every
checkpoint and export names the segment that made it, and has the size and SHA-256 of its files on record. A checkpoint
also holds a copy of the record, so a lost run.json can be recovered.

`History` reads all copies, and takes as the current record that of the newest segment with an intact checkpoint or
export. That record's list of segments says which checkpoints and exports belong to the run. Any others come from a
machine that fell behind, or from before a `from_step`, and are moved to set-aside/ as a *branch*, a run of their own.

One job trains in a folder at a time (`lock`). Files are written under a temporary name and then renamed, and a file is
deleted or replaced only if its content proves that nbtrain wrote it (`safe_files`). To read the code, start with
`record` and `history`; `nbtrain.mirroring` copies a working copy to the output folder.
"""
