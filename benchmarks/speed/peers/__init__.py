"""What a user would write in place of each command. These import nothing of ours."""
