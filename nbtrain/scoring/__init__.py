"""Score a run's steps from their pictures' embeddings, and recommend one."""
