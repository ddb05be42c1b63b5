"""Maps: a body that reads prompts, and starts a child for each."""
