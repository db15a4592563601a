# Usage: Rscript bam.R TABLE.csv FORMULA KNOTS.json
# The table has the columns count, exposure and fold, and the JSON file has the knots of each fold to fit. Reads
# them once. Then, for each line on standard input, prints the held-out Poisson deviance per unit of exposure in
# those folds, so that the caller can time the fits without R's start-up.
suppressMessages(library(mgcv))
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1], stringsAsFactors = TRUE)
knots <- jsonlite::fromJSON(arguments[3])
cat("ready\n")
input <- file("stdin", "r")
while (length(readLines(input, 1))) {
  errors <- sapply(names(knots), function(fold) {
    fit <- bam(as.formula(arguments[2]), poisson, table[table$fold != fold, ], knots = knots[[fold]],
               discrete = TRUE, nthreads = 2, drop.unused.levels = FALSE)
    test <- table[table$fold == fold, ]
    sum(poisson()$dev.resids(test$count, predict(fit, test, type = "response"), 1)) / sum(test$exposure)
  })
  cat(sprintf("%.15g", errors), "\n")
  flush(stdout())
}
