"""Tables in, findings out. Nothing here reads a file or knows how a finding will be laid out."""
