# hack/setup installs `just` as .tools/bin/just.

# List the recipes.
default:
    @{{ just_executable() }} --list

# Drain a host while you watch. --keep leaves the lab up.
demo *flags:
    hack/demo {{ flags }}

# Lints, unit tests and every end-to-end suite.
test:
    hack/test

# Format and lints only.
lint:
    hack/lint

# One end-to-end suite, or some of its tests: just e2e hypervisors faults
e2e suite *tests:
    hack/e2e {{ suite }} {{ tests }}

# Rewrite the CRDs and the reference pages from the types.
generate:
    UPDATE=1 cargo test --workspace --test generated

# One benchmark (drain, fleet, growth, ha, host, machines, backup, keystone, nova or arbiter), or all of them.
bench name="drain fleet growth ha host machines backup keystone nova arbiter" *scenarios:
    set -e; for name in {{ name }}; do hack/bench $name {{ scenarios }}; done

# A tarball of the programs, the chart and plain manifests.
dist:
    hack/dist

# Build the images and push them as REPOSITORY/NAME:VERSION. BASE overrides the base image.
images repository:
    hack/dist {{ repository }}
