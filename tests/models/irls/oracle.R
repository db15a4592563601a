# Writes oracle.json: a simulated table, and the results of glmnet and MASS on it.
# Usage, from this directory: Rscript oracle.R
suppressMessages({library(glmnet); library(MASS); library(jsonlite)})
set.seed(1)
n <- 160
table <- data.frame(x = round(rnorm(n), 2), z = round(runif(n, 0, 10), 1), noise = round(rnorm(n), 2),
                    region = sample(c("a", "b", "c"), n, TRUE), years = round(runif(n, 0.3, 2), 2),
                    w = sample(1:3, n, TRUE), shift = round(rnorm(n, 0, 0.3), 2), fold = rep(1:4, length.out = n))
signal <- with(table, 0.5 * x - 0.08 * z + 0.6 * (region == "b") + shift)
table$claims <- rnbinom(n, mu = 3 * table$years * exp(signal), size = 2)
table$cost <- round(rgamma(n, 3, 3 / exp(signal)), 3)
table$sold <- rbinom(n, 1, plogis(2 * signal))
table$kind <- c("p", "q", "r")[apply(outer(signal, c(0, 2, -1)) - log(-log(runif(3 * n))), 1, which.max)]
x <- model.matrix(~ x + z + noise + region, table)[, -1]
rate <- table$claims / table$years
penalties <- c(0.08, 0.02, 0.003)
glmnet.control(epsnr = 1e-15, mxitnr = 1000)

# Return the held-out means, (rows, penalties, ...), from `fit(training mask)`.
cross_validate <- function(fit, offset = NULL) {
  by_fold <- lapply(1:4, function(fold) {
    is_test <- table$fold == fold
    predict(fit(!is_test), x[is_test, ], type = "response", newoffset = offset[is_test])
  })
  by_fold <- lapply(by_fold, function(means) if (length(dim(means)) == 3) means[, 1, ] else means)
  unname(do.call(rbind, by_fold)[order(order(table$fold)), , drop = FALSE])
}

run_glmnet <- function(y, family, alpha, weights = rep(1, n), offset = NULL) {
  fit <- function(rows) glmnet(x[rows, ], y[rows], family = family, alpha = alpha, lambda = penalties,
                               weights = weights[rows], offset = offset[rows], thresh = 1e-20, maxit = 1e7)
  full <- fit(rep(TRUE, n))
  list(predictions = cross_validate(fit, offset),
       coefficients = if (!is.list(coef(full))) unname(t(as.matrix(coef(full)))),
       max_penalty = glmnet(x, y, family = family, alpha = alpha, weights = weights, offset = offset)$lambda[1])
}

run_glm_nb <- function(formula) {
  fit <- function(rows) glm.nb(formula, table[rows, ], weights = w, control = glm.control(1e-13, 200))
  full <- fit(rep(TRUE, n))
  predictions <- numeric(n)
  for (fold in 1:4) {
    is_test <- table$fold == fold
    predictions[is_test] <- predict(fit(!is_test), table[is_test, ], type = "response") / table$years[is_test]
  }
  list(predictions = predictions, coefficients = unname(coef(full)), theta = full$theta, aic = AIC(full),
       dispersion = sum(residuals(full, "pearson")^2) / full$df.residual)
}

# Alternate glmnet at a fixed theta with theta's maximum-likelihood estimate.
run_negative_binomial_lasso <- function(penalty) {
  theta <- 1
  for (iteration in 1:30) {
    fit <- glmnet(x, table$claims, family = negative.binomial(theta), lambda = penalty, thresh = 1e-20)
    theta <- c(theta.ml(table$claims, c(predict(fit, x, type = "response")), limit = 100, eps = 1e-12))
  }
  list(coefficients = as.numeric(coef(fit)), theta = theta)
}

get_dispersion <- function(formula, family) {
  fit <- glm(formula, family, table, weights = w, control = glm.control(1e-14, 200))
  sum(residuals(fit, "pearson")^2) / fit$df.residual
}

write_json(list(
  table = table, penalties = penalties,
  lasso = list(
    poisson = run_glmnet(rate, "poisson", 1, table$years * table$w),
    offset = run_glmnet(table$claims, "poisson", 0.5, offset = table$shift),
    binomial = run_glmnet(table$sold, "binomial", 0.5, table$w),
    probit = run_glmnet(table$sold, binomial("probit"), 1),
    gamma = run_glmnet(table$cost, Gamma("log"), 1, table$w),
    multinomial = run_glmnet(factor(table$kind), "multinomial", 1),
    multinomial_elastic_net = run_glmnet(factor(table$kind), "multinomial", 0.3, table$w)),
  negative_binomial = run_glm_nb(claims ~ x + z + region + offset(log(years))),
  negative_binomial_lasso = run_negative_binomial_lasso(0.05),
  dispersion = list(
    poisson = get_dispersion(claims ~ x + region + offset(log(years)), poisson),
    gamma = get_dispersion(cost ~ x + region, Gamma("log")),
    binomial = get_dispersion(sold ~ x + region, binomial),
    gaussian = get_dispersion(cost ~ x + region, gaussian))
), "oracle.json", dataframe = "columns", digits = I(10), auto_unbox = TRUE)
