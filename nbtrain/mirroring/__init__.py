"""Train on the local disk, and copy the run to a slow folder that outlasts the machine, such as Drive.

The worker writes to a *working copy* in the cache (`working_copies`). A `Mirror` copies new checkpoints, previews and
exports from there to the output folder, in one direction and on its own thread (`mirror`, `transfer`). When training
ends, the working copy is emptied. Photos and class images that exist only on this machine are copied too
(`kept_photos`, `class_images`), so that a fresh machine can resume from the output folder alone.
"""
