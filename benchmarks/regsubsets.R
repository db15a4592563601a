# Usage: Rscript regsubsets.R TABLE.bin ROW_COUNT METHOD MAX_SIZE
# The table holds doubles by column: the fold, the response, then the predictors. For each line on standard
# input, prints the cross-validated errors of every size, so that the caller can time the call without R's start-up.
library(leaps)
arguments <- commandArgs(trailingOnly = TRUE)
table <- matrix(readBin(arguments[1], "double", file.size(arguments[1]) / 8), as.integer(arguments[2]))
x <- table[, -(1:2)]
colnames(x) <- paste0("x", seq_len(ncol(x)))
max_size <- as.integer(arguments[4])
cat("ready\n")
input <- file("stdin", "r")
while (length(readLines(input, 1))) {
  sums <- numeric(max_size)
  for (fold in unique(table[, 1])) {
    is_test <- table[, 1] == fold
    fit <- regsubsets(x[!is_test, ], table[!is_test, 2], nvmax = max_size, method = arguments[3])
    betas <- matrix(0, 1 + ncol(x), max_size, dimnames = list(c("(Intercept)", colnames(x)), NULL))
    coefficients <- coef(fit, 1:max_size)
    for (size in 1:max_size) betas[names(coefficients[[size]]), size] <- coefficients[[size]]
    sums <- sums + colSums((table[is_test, 2] - cbind(1, x[is_test, ]) %*% betas)^2)
  }
  cat(sprintf("%.15g", sums / nrow(x)), "\n")
  flush(stdout())
}
