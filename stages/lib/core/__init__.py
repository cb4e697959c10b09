"""What every stage needs. Standard library only: it runs in every toolchain and on the host."""
