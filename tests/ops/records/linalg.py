"""Records of linear algebra and contractions."""

RECORDS = []
