// Checks of a declaration, which may come from anyone's plug-in.
#pragma once

#include <string>

#include "latentops/declaration.h"

namespace latentops {

// Throws Error unless every binding can follow it. Fills in the outputs' types.
Declaration validated(Declaration op);

// What a caller could tell apart in two operators of one name; empty if nothing.
std::string difference(const Declaration& old, const Declaration& op);

}  // namespace latentops
