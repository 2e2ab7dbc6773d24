"""The Ops of linear algebra: LAPACK on whole matrices, and the steps of the factorisations that span devices."""
