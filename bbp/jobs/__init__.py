"""What each command does. A job hands the packages below it what they need from one another."""
