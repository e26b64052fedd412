"""What a study keeps on disk, and the checks that it still belongs to that study."""
