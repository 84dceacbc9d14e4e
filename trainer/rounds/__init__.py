"""Self-training in rounds: `running.run` checks its options, and `course.Course` carries it out."""
