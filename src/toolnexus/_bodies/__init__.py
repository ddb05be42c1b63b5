"""What a handle can run in place of the model loop. Each is built on steps, and the actor names none of them."""
