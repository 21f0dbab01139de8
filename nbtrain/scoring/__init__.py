"""Score a run's steps from their pictures' embeddings, and come to a verdict."""
