"""Functions from a graph to a graph, or to facts about it. They know no backend."""
