# Simulates simulated.csv, and writes what leaps and step select in each of its folds to expected.json.
# Run from this directory: Rscript make_expected.R
library(leaps)
library(jsonlite)

set.seed(1)
n <- 240
x <- matrix(rnorm(n * 8), n) %*% chol(0.8^abs(outer(1:8, 1:8, "-")))
table <- data.frame(round(x, 2), region = sample(c("a", "b", "c"), n, TRUE), fold = rep(1:4, length.out = n))
names(table)[1:8] <- paste0("x", 1:8)
signal <- with(table, 0.6 * x1 - 0.7 * x2 + 0.4 * x3 + 0.2 * x6 + 0.5 * (region == "b") * (1 + x4))
table$w <- round(runif(n, 0.5, 2), 1)
table$y <- round(signal + rnorm(n), 2)
table$claims <- rpois(n, table$w * exp(signal / 2))
table$sold <- rbinom(n, 1, plogis(1.5 * signal))
table$cost <- round(rgamma(n, 4, 4 / exp(signal / 2)), 3)
write.csv(table, "simulated.csv", row.names = FALSE, quote = FALSE)

training_sets <- c(list(table), lapply(1:4, function(fold) table[table$fold != fold, ]))
test_sets <- c(list(table[0, ]), split(table, table$fold))

run_leaps <- function(method) {
  formula <- y ~ x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + region
  fits <- lapply(training_sets, function(train) {
    regsubsets(model.matrix(formula, train)[, -1], train$y, weights = train$w, nvmax = 10, method = method)
  })
  lapply(1:10, function(size) {
    coefficients <- lapply(fits, coef, size)
    losses <- Map(function(beta, test) {
      test$w * (test$y - model.matrix(formula, test)[, names(beta)] %*% beta)^2
    }, coefficients[-1], test_sets[-1])
    list(terms = lapply(coefficients, function(beta) I(names(beta)[-1])), test_error = sum(unlist(losses)) / sum(table$w))
  })
}

run_step <- function(response, family, criterion, offset = "1") {
  scope <- paste("~", offset, "+ x1 * x2 + x3 + x4 * region + poly(x5, 2) + x6 + x7 + x8")
  fits <- lapply(training_sets, function(train) {
    formula <- as.formula(paste(response, "~", offset))
    null <- if (family$family == "gaussian") lm(formula, train) else glm(formula, family, train, epsilon = 1e-14)
    step(null, as.formula(scope), direction = "both", k = if (criterion == "aic") 2 else log(nrow(train)), trace = 0)
  })
  losses <- Map(function(fit, test) {
    family$dev.resids(test[[response]], predict(fit, test, type = "response"), 1)
  }, fits[-1], test_sets[-1])
  list(
    formula = paste(response, scope), family = tolower(family$family), link = family$link, criterion = criterion,
    terms = lapply(fits, function(fit) I(labels(terms(fit)))), test_error = mean(unlist(losses)), aic = AIC(fits[[1]])
  )
}

expected <- list(
  subset = lapply(c(best = "exhaustive", forward = "forward", backward = "backward"), run_leaps),
  stepwise = list(
    run_step("y", gaussian(), "aic"), run_step("y", gaussian(), "bic"),
    run_step("claims", poisson(), "aic", "offset(log(w))"), run_step("claims", poisson(), "bic", "offset(log(w))"),
    run_step("sold", binomial(), "aic"), run_step("sold", binomial("probit"), "bic"),
    run_step("cost", Gamma("log"), "aic"), run_step("cost", Gamma("log"), "bic")
  )
)
write_json(expected, "expected.json", auto_unbox = TRUE, digits = 12)
