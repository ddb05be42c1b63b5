"""What an agent is and inherits, checked and ready to run, and the result that it gives. None of it needs trio."""
