"""Reading items: the questions of a task, or records in which only the answers are scored."""
