"""Operations on symmetric tensors. They infer each result's structure, and build Ops on the stored tensors."""
