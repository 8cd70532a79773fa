#pragma once

/* Marks the symbols that the shared library exports. */
#define LATENTOPS_API __attribute__((visibility("default")))
