"""Operations on whole arrays. The public ones are exported from `fusedjax`."""
