# Writes additive.csv (simulated data) and additive.json (mgcv's REML fits of it) to the working directory.
library(mgcv)
set.seed(1)
n <- 600
data <- data.frame(
  x = round(runif(n, 0, 10), 3), z = round(rgamma(n, 3), 3), w = round(runif(n, 0.3, 2), 2),
  f = factor(sample(c("a", "b", "c"), n, TRUE)), g = factor(sprintf("g%03d", sample(120, n, TRUE)))
)
eta <- with(data, sin(x) * (1 + (f == "b") / 2) + log(z) * x / 12 + rnorm(120, sd = 0.4)[g])
data$normal <- round(eta + rnorm(n, sd = 0.5 / sqrt(data$w)), 3)
data$count <- rpois(n, data$w * exp(eta - 1))
data$binary <- rbinom(n, 1, plogis(eta))
data$positive <- signif(rgamma(n, shape = 1.5 * data$w, scale = exp(eta) / 1.5 / data$w), 4)
data$cost <- signif(rTweedie(exp(eta), p = 1.5, phi = 4), 4)
write.csv(data, "additive.csv", row.names = FALSE, quote = FALSE)

# heldout's default knots of a column without ties.
get_knots <- function(x, k) sort(x)[floor((n - 1) * round(seq(0, 720, length.out = k)) / 720 + 1e-9) + 1]

fit_case <- function(formula, reference, options = list(), family = gaussian(), k = 10, w = rep(1, n)) {
  data$prior_weight <- w
  fit <- gam(
    reference, family, data, weights = prior_weight, method = "REML",
    knots = list(x = get_knots(data$x, k), z = get_knots(data$z, k)),
    control = gam.control(epsilon = 1e-11, newton = list(conv.tol = 1e-10))
  )
  first_term <- predict(fit, data[1:5, ], type = "terms", se.fit = TRUE)
  label <- fit$smooth[[1]]$label
  list(
    formula = formula, options = options, fitted = fitted(fit)[1:20],
    edf = I(sapply(fit$smooth, function(term) sum(fit$edf[term$first.para:term$last.para]))),
    effect = first_term$fit[, label], effect_se = first_term$se.fit[, label]
  )
}

cases <- list(
  weighted = fit_case(
    "normal ~ s(x) + s(z) + f", normal ~ s(x, bs = "cr") + s(z, bs = "cr") + f, list(weights = "w"), w = data$w
  ),
  by_factor = fit_case("normal ~ s(x, by=f) + z", normal ~ s(x, bs = "cr", by = f) + f + z),
  by_number = fit_case("normal ~ s(x, by=z)", normal ~ s(x, bs = "cr", by = z)),
  tensor = fit_case("normal ~ te(x, z)", normal ~ te(x, z), k = 5),
  random_effects = fit_case(
    "normal ~ s(x) + re(f) + re(g)", normal ~ s(x, bs = "cr") + s(f, bs = "re") + s(g, bs = "re")
  ),
  poisson = fit_case(
    "count ~ s(x) + re(g) + f", count ~ s(x, bs = "cr") + s(g, bs = "re") + f + offset(log(w)),
    list(family = "poisson", exposure = "w"), poisson()
  ),
  binomial = fit_case(
    "binary ~ s(x) + re(g)", binary ~ s(x, bs = "cr") + s(g, bs = "re"), list(family = "binomial"), binomial()
  ),
  cloglog = fit_case(
    "glm(link=cloglog): binary ~ s(x) + z", binary ~ s(x, bs = "cr") + z, list(family = "binomial"), binomial("cloglog")
  ),
  gamma = fit_case(
    "positive ~ s(x) + s(z)", positive ~ s(x, bs = "cr") + s(z, bs = "cr"),
    list(family = "gamma", weights = "w"), Gamma("log"), w = data$w
  ),
  tweedie = fit_case(
    "cost ~ s(x) + re(g)", cost ~ s(x, bs = "cr") + s(g, bs = "re"), list(family = "tweedie:1.5"), Tweedie(1.5, "log")
  )
)
writeLines(jsonlite::toJSON(cases, auto_unbox = TRUE, digits = I(9)), "additive.json")
