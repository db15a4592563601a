# Usage: Rscript cv_glmnet.R TABLE.csv FORMULA ALPHA
# Builds the sparse design once. Then, for each line of penalties on standard input, prints cv.glmnet's Poisson
# test errors, so that the caller can time the call without R's start-up.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1], stringsAsFactors = TRUE)
x <- sparse.model.matrix(as.formula(arguments[2]), table)[, -1]
cat("ready\n")
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  result <- cv.glmnet(x, table$nclaims / table$expo, weights = table$expo, foldid = as.integer(factor(table$fold)),
                      family = "poisson", alpha = as.numeric(arguments[3]), lambda = scan(text = line, quiet = TRUE))
  cat(sprintf("%.15g", result$cvm), "\n")
  flush(stdout())
}
